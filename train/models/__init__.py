"""The built-in models, and the loading of timm's, torchvision's and Hugging Face's."""
