//! On a contested path, lends the channel that competes some of the weight of the flows that are held back for it.
//!
//! Those flows no longer win their part of the link, and one flow alone would take minutes to win it back. So only every
//! fourth episode of loss reaches it, and the others are repaired. It then counts for about two flows, which is no more
//! than the channels were before.

/// The losses of so many seconds are one episode.
const EPISODE: f64 = 1.0;
const FELT_ONE_IN: u32 = 4;

#[derive(Debug, Default)]
pub struct Lending {
    pub is_on: bool,
    episodes: u32,
    began: Option<f64>,
}

impl Lending {
    pub fn advance(&mut self, has_lost: bool, now: f64) {
        if self.began.take_if(|began| now - *began >= EPISODE).is_some() {
            self.episodes = (self.episodes + 1) % FELT_ONE_IN;
        }
        self.began = self.began.or((has_lost && self.is_on).then_some(now));
    }

    pub fn repairs(&self) -> bool {
        self.is_on && self.episodes + 1 < FELT_ONE_IN
    }
}
