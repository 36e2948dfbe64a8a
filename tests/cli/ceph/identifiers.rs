//! Controller identifiers where the ledger cannot speak for a gateway.

use longbus_host::wire::Status;
use serde_json::json;

use crate::ceph::rig::{Gateway, Image, NQN, cluster_file, eventually, status};

#[test]
#[ignore = "needs a cluster"]
fn the_identifiers_of_a_gateway_that_was_shut_out_stay_its_own_until_it_ends() {
    let image = Image::new("narrow");
    let settings = "min_cntlid = 1\nmax_cntlid = 4\nnamespace = [{ disk = \"rbd:rbd/narrow\" }]";
    let [frozen, other] = [0, 1].map(|_| Gateway::with_subsystem(settings));
    let [first, mut second] = [frozen.host(1), other.host(2)];
    frozen.freeze();
    eventually("it is shut out", || {
        second.write(1) == Status::SUCCESS && image.ledger()["evictions"] == 1
    });
    let mut kept = Vec::new();
    while let Ok(controller) = other.try_connect(1) {
        assert_ne!(controller.id(), first.controller.id());
        kept.push(controller);
    }
    assert_eq!(status(other.try_connect(1)), Status::CONNECT_CONTROLLER_BUSY);
    drop(frozen);
    other.connect(1);
}

#[test]
#[ignore = "needs a cluster"]
fn a_controller_that_is_older_than_the_image_is_dropped_if_another_gateway_has_its_identifier() {
    let image = Image::new("belatedly-shared");
    let first = image.gateway();
    let second = Gateway::serve("mem:1M");
    let [earlier, mut twin] = [first.host(1), second.host(1)];
    assert_eq!(earlier.controller.id(), twin.controller.id());
    let conf = cluster_file("ceph.conf");
    let disk = json!({
        "pool_name": "rbd", "rbd_name": image.0, "block_size": 512, "config": { "conf": conf },
    });
    let namespace = json!({ "bdev_name": second.call("bdev_rbd_create", disk) });
    second.call("nvmf_subsystem_add_ns", json!({ "nqn": NQN, "namespace": namespace }));
    eventually("it is dropped", || twin.queue.poll().is_err());
    assert_ne!(second.connect(1).id(), earlier.controller.id());
}
