//! Limits on open connections, under which one source cannot shut the others out.
//!
//! A fixed limit for each source would turn away a load balancer or a large NAT while there is room for it. So any source
//! may take the first nine tenths, and the last tenth is kept for those that hold few connections.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The connections under one limit. It has an entry for no source that has none.
#[derive(Clone, Default)]
pub struct Limiter(Arc<Mutex<Counts>>);

#[derive(Default)]
struct Counts {
    total: usize,
    by_source: HashMap<IpAddr, usize>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Refused {
    Full,
    SourceOverShare,
}

/// A place under a limit, until it is dropped.
pub struct Permit {
    limiter: Limiter,
    source: IpAddr,
}

impl Limiter {
    pub fn acquire(&self, client: IpAddr, limit: usize) -> Result<Permit, Refused> {
        let (source, mut counts) = (source_of(client), self.counts());
        let held = counts.by_source.get(&source).copied().unwrap_or(0);
        if counts.total >= limit {
            return Err(Refused::Full);
        }
        if counts.total >= limit - limit / 10 && held >= limit.div_ceil(100) {
            return Err(Refused::SourceOverShare);
        }
        counts.total += 1;
        counts.by_source.insert(source, held + 1);
        Ok(Permit { limiter: self.clone(), source })
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut counts = self.limiter.counts();
        counts.total -= 1;
        if let Entry::Occupied(mut held) = counts.by_source.entry(self.source) {
            *held.get_mut() -= 1;
            if *held.get() == 0 {
                held.remove();
            }
        }
    }
}

/// An IPv6 host chooses freely among the addresses of its /64.
fn source_of(client: IpAddr) -> IpAddr {
    match client.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: usize = 1000;

    fn take_all(limiter: &Limiter, client: &str) -> Vec<Permit> {
        std::iter::from_fn(|| limiter.acquire(client.parse().unwrap(), LIMIT).ok()).collect()
    }

    #[test]
    fn one_source_gets_nine_tenths_and_the_rest_is_shared_out() {
        let limiter = Limiter::default();
        let greedy = take_all(&limiter, "2001:db8::1");
        assert_eq!(greedy.len(), 900);
        assert_eq!(limiter.acquire("2001:db8::2".parse().unwrap(), LIMIT).err(), Some(Refused::SourceOverShare));

        let others: Vec<_> = (1..=10).map(|host| take_all(&limiter, &format!("::ffff:192.0.2.{host}"))).collect();
        assert!(others.iter().all(|permits| permits.len() == 10));
        assert_eq!(limiter.acquire("192.0.2.99".parse().unwrap(), LIMIT).err(), Some(Refused::Full));

        drop((greedy, others));
        assert!(limiter.counts().by_source.is_empty());
        assert_eq!(take_all(&limiter, "192.0.2.1").len(), 900);
    }
}
