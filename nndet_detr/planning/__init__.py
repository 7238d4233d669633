"""Self-configuration: object statistics and a budget in, a plan out. Needs only numpy and scipy."""
