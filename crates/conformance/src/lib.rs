//! The tests that every transport must pass, and the rig that they run on.
//!
//! A transport implements [`Fabric`] and [`Link`], and calls [`conformance_tests!`]. A [`Rig`]
//! steps a target's poll groups and its hosts' links on the test's own thread, in virtual time,
//! over a [`Model`] disk. Its methods panic on anything unexpected, and dropping it checks that
//! every queue, request, buffer and lease came back.
//!
//! ```
//! use longbus_conformance::{Rig, tcp::Tcp};
//!
//! let mut rig = Rig::new(Tcp::default());
//! let host = rig.host();
//! rig.write(host.io, 0, &[7; 4096]);
//! rig.disk.power_cut();
//! assert_eq!(rig.read(host.io, 0, 4096), [0; 4096]);
//! ```

#![forbid(unsafe_code)]

mod commands;
mod link;
mod model;
pub mod rdma;
mod rig;
pub mod simulation;
pub mod suite;
pub mod tcp;

pub use commands::{
    Host, Identity, abort, blocks, deallocate, flush, fua, halves, noise, reservation,
};
pub use link::{Data, Fabric, Link, Reply};
pub use model::{Behaviour, Model};
pub use rig::{DISK_BYTES, HOST_NQN, NQN, Queue, Rig, Ticket};

/// Declares a `#[test]` for each case of the [`suite`], and for the [`simulation`], over the
/// [`Fabric`] that an expression makes.
#[macro_export]
macro_rules! conformance_tests {
    ($fabric:expr) => {
        $crate::conformance_tests!($fabric;
            atomicity::a_slow_read_gets_whole_blocks_and_holds_up_no_write
            atomicity::a_slow_write_shows_no_part_of_a_block_and_holds_up_nobody
            atomicity::a_fenced_host_s_slow_read_shows_no_later_write
            atomicity::overlapping_operations_reach_the_disk_one_after_another
            atomicity::a_lent_read_waits_for_a_change_in_the_disk
            data::every_size_comes_back_as_written
            data::a_full_queue_completes_in_any_order
            data::bad_commands_get_their_status
            data::a_command_that_moves_no_data_ignores_any_in_its_capsule
            data::a_failing_disk_gives_a_status_and_no_data
            data::a_full_backend_is_retried
            data::no_host_reads_leftover_bytes
            data::completions_carry_the_queue_head
            data::discovery_lists_the_listener
            sharing::a_pair_writes_only_what_compared_equal
            sharing::a_half_without_its_partner_fails
            sharing::a_pair_waits_for_earlier_writes_and_holds_up_later_ones
            sharing::a_pair_in_any_state_can_be_torn_down
            sharing::nothing_of_a_fenced_host_lands_after_the_preempt
            teardown::a_disconnect_in_any_state_frees_everything
            teardown::a_reset_in_any_state_frees_everything
            teardown::abort_ends_what_has_not_reached_the_disk
            teardown::a_late_write_never_lands_over_a_newer_one
            teardown::a_stalled_host_starves_nobody
            teardown::a_stalled_transfer_gives_up_the_last_buffers
            teardown::a_silent_host_loses_all_its_queues
            teardown::a_connection_that_never_connects_is_closed
            teardown::destroying_the_transport_closes_its_queues
            teardown::shutdown_answers_what_is_in_flight_and_flushes
        );

        #[test]
        fn seeded_teardowns_lose_nothing() {
            for seed in $crate::simulation::seeds() {
                $crate::simulation::run($fabric, seed);
            }
        }
    };
    ($fabric:expr; $($module:ident::$case:ident)*) => {$(
        #[test]
        fn $case() {
            $crate::suite::$module::$case(|| $fabric);
        }
    )*};
}
