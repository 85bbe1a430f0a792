"""The typed settings, their flags, and the presets as TOML."""
