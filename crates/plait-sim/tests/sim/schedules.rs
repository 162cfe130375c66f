//! Random schedules of faults. `examples/seeds.rs` runs any others.

use plait_sim::schedule;

#[test]
fn a_fixed_set_of_seeds_holds() {
    (0..200).for_each(|seed| _ = schedule::run(seed));
}

#[test]
fn a_seed_gives_the_same_run_each_time() {
    let digests = [1, 2, 3].map(schedule::run);
    assert_eq!([1, 2, 3].map(schedule::run), digests);
    assert_ne!(digests[0], digests[1]);
}
