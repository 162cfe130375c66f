//! Finds a path's bottleneck rate from the delay of its probes.
