# Next-token loss on the replies.
name: sft
