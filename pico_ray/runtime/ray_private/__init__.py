"""All that is used of Ray beyond its public interface. `train` is apart because it imports torch."""
