# A small convolutional network. Any other name, as in model=resnet18, is looked up in timm.
name: cnn
