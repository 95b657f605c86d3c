# A small convolutional network. Any other name, as in model=resnet18, is looked up in timm or on Hugging Face.
name: cnn
