# Lossless, for any model: prompt lookup, which copies drafts from earlier in the prompt or the reply.
defaults: [tree, _self_]

name: lookup
source: copies
