"""From a command line to a `Job`: overrides, composition, the schema, and the components that it describes."""
