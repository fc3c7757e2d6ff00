# Teaches a model to draft its own text, and keeps it what it was. Each part can be turned off.
defaults: [mtp, _self_]

name: distill
regenerate: 1024 # most tokens of a reply that the starting model writes in the data's place; 0 keeps the data's
hold: 1 # weight of next-token rows' KL from the frozen starting model; 0 trains them on the text instead
sharpness: 2 # mask rows learn the model's own next-token distribution to this power; null trains them on the text
reach: true # weigh each mask row by how likely the drafts before it are to be accepted
