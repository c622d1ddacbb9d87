"""Every message, setting, result and error, as msgspec structs. Pure."""
