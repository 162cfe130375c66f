//! For tests that need more than Rust and a C compiler.
//!
//! Each function says whether the test can run, and prints why not. With PLAIT_TEST_ALL set, as in CI, it panics instead.
//!
//! ```no_run
//! if !plait_lab::needs::root() || !plait_lab::needs::program("nft") {
//!     return;
//! }
//! ```

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::LazyLock;
use std::{env, thread};

use anyhow::{Context, Result};

use crate::{Host, cable};

/// The right to make network namespaces, veth pairs and TUN devices.
#[must_use]
pub fn root() -> bool {
    static OBSTACLE: LazyLock<Option<String>> = LazyLock::new(|| try_the_lab().err().map(|error| format!("{error:#}")));
    OBSTACLE.as_ref().is_none_or(|obstacle| that(false, &format!("root, or `unshare -r` ({obstacle})")))
}

/// A program on the PATH.
#[must_use]
pub fn program(name: &str) -> bool {
    let found = env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(name).is_file());
    that(found, &format!("the program {name}"))
}

/// A kernel with IPv6.
#[must_use]
pub fn ipv6() -> bool {
    that(Path::new("/proc/sys/net/ipv6").exists(), "IPv6")
}

/// Anything else; `what` completes "it needs ...".
#[must_use]
pub fn that(present: bool, what: &str) -> bool {
    if !present {
        assert!(env::var_os("PLAIT_TEST_ALL").is_none(), "PLAIT_TEST_ALL is set, and this test needs {what}");
        // Not `eprintln!`, which the test harness hides when a test passes.
        let line = format!("skipped {}: it needs {what}\n", thread::current().name().unwrap_or("a test"));
        let _ = io::stderr().write_all(line.as_bytes());
    }
    present
}

fn try_the_lab() -> Result<()> {
    cable("wan0", (&Host::new("a")?, "192.0.2.1/24"), (&Host::new("b")?, "192.0.2.2/24"))?;
    File::options().read(true).write(true).open("/dev/net/tun").context("cannot open /dev/net/tun")?;
    Ok(())
}
