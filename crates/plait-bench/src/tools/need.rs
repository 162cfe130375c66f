//! The programs that cases need, and where to get them.

use std::borrow::Cow;

use crate::host::{Command, command};
use crate::testbed::Side;

const GET_WIREGUARD: &str = "run `go install golang.zx2c4.com/wireguard@latest`, and put the result on the PATH \
                                  as wireguard-go; Debian 12's package predates the offloads that make it fast";
const GET_NEBULA: &str = "put nebula and nebula-cert on the PATH; they have offloads from 1.12 on";

/// A program that a case needs on one side.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Need {
    pub side: Side,
    pub program: String,
    pub source: Source,
    pub version_flag: Option<&'static str>,
    /// The oldest version that will do.
    pub oldest: Option<&'static str>,
    /// Whether a case is skipped, and the plan still runs, if the program is missing or too old.
    pub is_optional: bool,
    path: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Package(Cow<'static, str>),
    Advice(&'static str),
}

impl Need {
    /// One of the programs that the built-in tools use.
    pub fn known(side: Side, program: &str) -> Self {
        let package = |name| Source::Package(Cow::Borrowed(name));
        let (source, version_flag) = match program {
            "plait" => (Source::Advice("put it beside plait-bench, or on the PATH"), Some("--version")),
            "wireguard-go" => (Source::Advice(GET_WIREGUARD), Some("--version")),
            "nebula" => (Source::Advice(GET_NEBULA), Some("-version")),
            "nebula-cert" => (Source::Advice(GET_NEBULA), None),
            "age" => (package("age"), Some("--version")),
            "age-keygen" => (package("age"), None),
            "haproxy" => (package("haproxy"), Some("-v")),
            "ip" => (package("iproute2"), None),
            "iperf3" => (package("iperf3"), Some("--version")),
            "nginx" => (package("nginx"), Some("-v")),
            "openssl" => (package("openssl"), Some("version")),
            "openvpn" => (package("openvpn"), Some("--version")),
            "scp" => (package("openssh-client"), None),
            "ssh" => (package("openssh-client"), Some("-V")),
            "sshd" => (package("openssh-server"), None),
            "unshare" => (package("util-linux"), None),
            "wg" => (package("wireguard-tools"), None),
            "wrk" => (package("wrk"), Some("--version")),
            _ => return Self::own(side, program),
        };
        let oldest = match program {
            // For its offloads.
            "nebula" => Some("1.12"),
            // For `-e`.
            "nginx" => Some("1.19.5"),
            // For `--peer-fingerprint`.
            "openvpn" => Some("2.6"),
            // For `scp -s`. scp itself gives no version.
            "ssh" => Some("8.7"),
            _ => None,
        };
        let is_optional = program.starts_with("nebula");
        Self { side, program: program.to_owned(), source, version_flag, oldest, is_optional, path: None }
    }

    pub fn on_both(programs: &[&str]) -> Vec<Self> {
        programs
            .iter()
            .flat_map(|program| [Side::Server, Side::Client].map(|side| Self::known(side, program)))
            .collect()
    }

    /// A program that the plan names.
    pub fn own(side: Side, program: &str) -> Self {
        let source = Source::Advice("it is not on the PATH; --install adds what the tool's `packages` names");
        Self {
            side,
            program: program.to_owned(),
            source,
            version_flag: None,
            oldest: None,
            is_optional: false,
            path: None,
        }
    }

    /// Looks on a setup's own PATH, if it has one. That holds for the server's side.
    pub fn on_path(self, path: Option<String>) -> Self {
        Self { path: path.filter(|_| self.side == Side::Server), ..self }
    }

    /// Whether the plan says where the program is found, and so which program it is.
    pub fn has_own_path(&self) -> bool {
        self.path.is_some()
    }

    pub fn command(&self) -> Command {
        self.path.iter().fold(command![self.program], |command, path| command.var("PATH", path))
    }
}

impl Source {
    pub fn package(&self) -> Option<&str> {
        match self {
            Self::Package(name) => Some(name),
            Self::Advice(_) => None,
        }
    }
}
