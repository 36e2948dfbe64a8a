//! The crate stays in parts that can be read one at a time.

use longbus_testing::structure::Source;

fn source() -> Source {
    Source::read(concat!(env!("CARGO_MANIFEST_DIR"), "/src/lib.rs"))
}

#[test]
fn no_modules_import_one_another_in_a_circle() {
    let cycles = source().import_cycles();
    assert!(cycles.is_empty(), "{cycles:#?}");
}

#[test]
fn no_type_has_methods_in_more_than_eight_files() {
    let types = source().scattered_types(8);
    assert!(types.is_empty(), "{types:#?}");
}
