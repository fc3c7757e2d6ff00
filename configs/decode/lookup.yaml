# Lossless, on any model: drafts are what followed the latest match of the text's end, in the prompt or the reply.
defaults: [tree, _self_]

name: lookup
source: copies
