"""Settings: composed by Hydra from `conf/`, validated once, and passed on as frozen values."""
