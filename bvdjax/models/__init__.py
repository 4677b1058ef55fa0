"""The paper's networks, and adapters that give any model the same interface."""
