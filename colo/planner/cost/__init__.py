"""What an operator, a weight or a collective costs on a machine. Start with `pricing`; `cluster` is the machine."""
