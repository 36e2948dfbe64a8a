//! Keys as text and as files.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use longbus_auth::{Hash, Key, dhchap, tls};

/// Linux took this for the bytes 0 to 31.
const DHCHAP: &str = "DHHC-1:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:";

#[test]
fn keys_survive_their_text_and_show_nothing_otherwise() {
    assert_eq!(*DHCHAP.parse::<Key>().unwrap().reveal(), DHCHAP);
    let dhchap = Hash::ALL.iter().map(|&hash| Key::Dhchap(dhchap::Key::generate(hash).unwrap()));
    let tls = Hash::ALL[..2].iter().map(|&hash| Key::Tls(tls::Key::generate(hash).unwrap()));
    for key in dhchap.chain(tls) {
        assert_eq!(key.reveal().parse::<Key>().unwrap(), key);
        assert!(format!("{key:?}").ends_with("(Key(secret))"));
    }
    assert_ne!(
        tls::Key::generate(Hash::Sha256).unwrap(),
        tls::Key::generate(Hash::Sha256).unwrap()
    );
    assert!(tls::Key::generate(Hash::Sha512).is_err());
}

#[test]
fn a_bad_key_is_explained_and_not_quoted() {
    for (from, to, expected) in [
        ("AAEC", "AAED", "checksum is wrong"),
        ("AAEC", "", "not Base64"),
        ("AAEC", "é!!", "not Base64"),
        (":00:", ":04:", "hash field"),
        ("aR:", "aR", "last colon"),
        ("DHHC-1", "DHHC-2", "not a key"),
        ("DHHC-1:00", "NVMeTLSkey-1:02", "48 with sha384"),
    ] {
        let error = DHCHAP.replace(from, to).parse::<Key>().unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("AwQF"), "{error}");
    }
}

#[test]
fn a_key_file_must_be_private_small_and_regular() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("key");
    fs::write(&path, format!("{DHCHAP}\n")).unwrap();
    for (mode, accepted) in [(0o400, true), (0o644, false), (0o660, false), (0o640, true)] {
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        assert_eq!(Key::read(&path).is_ok(), accepted, "{mode:o}");
    }
    fs::write(&path, format!("{DHCHAP:2000}")).unwrap();
    for path in [&path, folder.path()] {
        assert!(Key::read(path).unwrap_err().to_string().contains("regular file"));
    }
}
