"""Seeded faults against a whole cluster, in network namespaces of its own. Every job must end with the same bits."""
