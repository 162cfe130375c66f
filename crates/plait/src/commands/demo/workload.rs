//! The demo's traffic: a monitor and a database client that wait for every answer, and a backup that takes what it can.

use std::net::{SocketAddr, TcpListener};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use plait_lab::{Bulk, Host, Load, Queries, Times, Transfer};

const AT_REST: Duration = Duration::from_secs(1);
/// Time for the backup to fill whatever queue it finds.
const WARM_UP: Duration = Duration::from_secs(3);
const MEASUREMENT: Duration = Duration::from_secs(4);
const BACKUP_CONNECTIONS: usize = 4;

/// A kind of traffic, with a TCP port that the default table gives to its channel.
#[derive(Clone, Copy)]
pub struct Class {
    pub name: &'static str,
    pub channel: &'static str,
    pub port: u16,
}

pub const CLASSES: [Class; 3] = [
    Class { name: "monitoring", channel: "ops", port: 9100 },
    Class { name: "database", channel: "sync", port: 5432 },
    Class { name: "backup", channel: "data", port: 873 },
];

/// A listener in the cloud, and the address by which the office reaches it.
pub struct Service {
    pub address: SocketAddr,
    pub listener: TcpListener,
}

pub struct Workload {
    pub client: Host,
    pub monitoring: Service,
    pub database: Service,
    pub backup: Service,
}

pub struct Measurement {
    pub monitoring: Times,
    pub database: Times,
    pub backup: Option<Transfer>,
}

impl Workload {
    pub fn at_rest(&self) -> Result<Measurement> {
        self.query_during(|| {
            thread::sleep(AT_REST);
            None
        })
    }

    pub fn during_backup(&self) -> Result<Measurement> {
        let load = Load { connections: BACKUP_CONNECTIONS, ..Load::default() };
        let backup = Bulk::start_through(&self.client, self.backup.address, &self.backup.listener, load)?;
        thread::sleep(WARM_UP);
        let measurement = self.query_during(|| Some(backup.measure(MEASUREMENT)))?;
        backup.finish()?;
        Ok(measurement)
    }

    fn query_during(&self, meanwhile: impl FnOnce() -> Option<Transfer>) -> Result<Measurement> {
        let start = |service: &Service| Queries::start(&self.client, service.address, &service.listener);
        let (monitoring, database) = (start(&self.monitoring)?, start(&self.database)?);
        let backup = meanwhile();
        Ok(Measurement { monitoring: monitoring.finish()?, database: database.finish()?, backup })
    }
}
