"""The Hydra configs, packaged so that an installed command finds them."""
