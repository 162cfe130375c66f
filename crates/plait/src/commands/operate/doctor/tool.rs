//! Runs the system's tools.

use std::io;
use std::process::{Command, Stdio};

/// What the tool prints. A tool that is missing gives [`io::ErrorKind::NotFound`].
pub fn output(program: &str, arguments: &[&str]) -> io::Result<String> {
    // Most of them live in sbin, which an ordinary user's PATH leaves out.
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or("/usr/bin:/bin".into()));
    let output =
        Command::new(program).args(arguments).env("PATH", path).env("LC_ALL", "C").stdin(Stdio::null()).output()?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(stderr.lines().next().unwrap_or("it failed")));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
