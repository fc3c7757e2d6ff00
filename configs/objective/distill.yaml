defaults: [mtp, _self_]

name: distill
regenerate: 1024
temperature: 0
hold: 1
own_drafts: true
reach: overlap
sharpness: 1
