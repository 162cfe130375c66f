//! The proxy on a crypto card.
