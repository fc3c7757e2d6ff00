# The paper's example settings for its MTP stage. Its SFT stage has clip=1.
defaults: [default, _self_]

epochs: 1
batch_size: 256
learning_rate: 2.0e-5
schedule: constant
clip: 1000
