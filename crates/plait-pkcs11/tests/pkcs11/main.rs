//! Those that need SoftHSM and OpenSSL are ignored by default.

mod faults;
mod lab;
mod parsing;
mod signing;
