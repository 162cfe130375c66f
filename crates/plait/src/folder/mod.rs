//! Where a site keeps its files.
