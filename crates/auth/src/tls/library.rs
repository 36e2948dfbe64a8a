//! Setting OpenSSL up. Its Rust bindings lack the TLS 1.3 key callbacks, which SHA-384 needs.

use std::ffi::{c_int, c_uchar};
use std::sync::{LazyLock, OnceLock};
use std::{ptr, slice};

use foreign_types::ForeignTypeRef;
use openssl::error::ErrorStack;
use openssl::ex_data::Index;
use openssl::ssl::{
    Ssl, SslContext, SslMethod, SslOptions, SslRef, SslSessionCacheMode, SslVerifyMode, SslVersion,
};
use openssl_sys::{EVP_MD, SSL, SSL_CIPHER, SSL_SESSION, SSL_SESSION_free, TLS1_3_VERSION};

use super::identity::Psk;
use crate::Hash;

/// The most identities of one ClientHello that are looked at.
const MOST_IDENTITIES: usize = 8;

type FindSession =
    unsafe extern "C" fn(*mut SSL, *const c_uchar, usize, *mut *mut SSL_SESSION) -> c_int;
type UseSession = unsafe extern "C" fn(
    *mut SSL,
    *const EVP_MD,
    *mut *const c_uchar,
    *mut usize,
    *mut *mut SSL_SESSION,
) -> c_int;

unsafe extern "C" {
    fn SSL_set_psk_find_session_callback(ssl: *mut SSL, callback: FindSession);
    fn SSL_set_psk_use_session_callback(ssl: *mut SSL, callback: UseSession);
    fn SSL_CIPHER_find(ssl: *mut SSL, id: *const c_uchar) -> *const SSL_CIPHER;
    safe fn SSL_SESSION_new() -> *mut SSL_SESSION;
    fn SSL_SESSION_set1_master_key(
        session: *mut SSL_SESSION,
        key: *const c_uchar,
        len: usize,
    ) -> c_int;
    fn SSL_SESSION_set_cipher(session: *mut SSL_SESSION, cipher: *const SSL_CIPHER) -> c_int;
    fn SSL_SESSION_set_protocol_version(session: *mut SSL_SESSION, version: c_int) -> c_int;
}

/// What the callbacks of one connection work with.
struct Keys {
    psk: Option<Psk>,
    offered: Vec<String>,
}

static KEYS: OnceLock<Index<Ssl, Keys>> = OnceLock::new();
static CONTEXT: LazyLock<Result<SslContext, ErrorStack>> = LazyLock::new(|| {
    let mut context = SslContext::builder(SslMethod::tls())?;
    context.set_min_proto_version(Some(SslVersion::TLS1_3))?;
    context.set_max_proto_version(Some(SslVersion::TLS1_3))?;
    // Linux takes a ticket for a broken connection.
    context.set_num_tickets(0)?;
    context.set_session_cache_mode(SslSessionCacheMode::OFF);
    context.clear_options(SslOptions::ENABLE_MIDDLEBOX_COMPAT);
    let index = Ssl::new_ex_index()?;
    KEYS.get_or_init(|| index);
    Ok(context.build())
});

/// A server that accepts only `psk`. Without one it fails, having noted what was [`offered`].
pub fn server(psk: Option<Psk>) -> Result<Ssl, ErrorStack> {
    let mut ssl = endpoint(psk)?;
    ssl.set_accept_state();
    // SAFETY: the connection is ours alone, and the callback has the type that OpenSSL documents.
    unsafe { SSL_set_psk_find_session_callback(ssl.as_ptr(), find_session) };
    Ok(ssl)
}

pub fn client(psk: Psk) -> Result<Ssl, ErrorStack> {
    let mut ssl = endpoint(Some(psk))?;
    ssl.set_connect_state();
    // Nothing is trusted, so a server that shows a certificate in place of the key is refused.
    ssl.set_verify(SslVerifyMode::PEER);
    // SAFETY: the connection is ours alone, and the callback has the type that OpenSSL documents.
    unsafe { SSL_set_psk_use_session_callback(ssl.as_ptr(), use_session) };
    Ok(ssl)
}

/// The identities that a server has been offered.
pub fn offered(ssl: &SslRef) -> &[String] {
    KEYS.get().and_then(|&index| ssl.ex_data(index)).map_or(&[], |keys| &keys.offered)
}

fn endpoint(psk: Option<Psk>) -> Result<Ssl, ErrorStack> {
    let mut ssl = Ssl::new(CONTEXT.as_ref().map_err(Clone::clone)?)?;
    // OpenSSL chooses the suite before it looks at identities, and skips those that do not fit.
    if let Some(psk) = &psk {
        ssl.set_ciphersuites(suite(psk.hash).0)?;
    }
    ssl.set_ex_data(*KEYS.wait(), Keys { psk, offered: Vec::new() });
    Ok(ssl)
}

fn suite(hash: Hash) -> (&'static str, [u8; 2]) {
    match hash {
        Hash::Sha256 => ("TLS_AES_128_GCM_SHA256", [0x13, 0x01]),
        _ => ("TLS_AES_256_GCM_SHA384", [0x13, 0x02]),
    }
}

/// A session that stands for `psk`, for OpenSSL to own. It is null if there is no memory.
fn session(ssl: &SslRef, psk: &Psk) -> *mut SSL_SESSION {
    // SAFETY: it reads two bytes, and returns an entry of a static table or null.
    let cipher = unsafe { SSL_CIPHER_find(ssl.as_ptr(), suite(psk.hash).1.as_ptr()) };
    let session = SSL_SESSION_new();
    if session.is_null() {
        return session;
    }
    // SAFETY: the session is new and ours. The secret is copied, and the cipher is static.
    unsafe {
        if cipher.is_null()
            || SSL_SESSION_set1_master_key(session, psk.secret.as_ptr(), psk.secret.len()) != 1
            || SSL_SESSION_set_cipher(session, cipher) != 1
            || SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) != 1
        {
            SSL_SESSION_free(session);
            return ptr::null_mut();
        }
    }
    session
}

unsafe extern "C" fn find_session(
    ssl: *mut SSL,
    identity: *const c_uchar,
    len: usize,
    found: *mut *mut SSL_SESSION,
) -> c_int {
    // SAFETY: OpenSSL calls from within a handshake step, whose caller has the connection alone.
    let ssl = unsafe { SslRef::from_ptr_mut(ssl) };
    // SAFETY: the identity lies in the ClientHello, which OpenSSL keeps during the call.
    let identity = String::from_utf8_lossy(unsafe { slice::from_raw_parts(identity, len) });
    let Some(keys) = ssl.ex_data_mut(*KEYS.wait()) else { return 0 };
    if keys.offered.len() < MOST_IDENTITIES {
        keys.offered.push(identity.to_string());
    }
    let psk = keys.psk.clone().filter(|psk| psk.identity == identity);
    // SAFETY: OpenSSL passes the address of a variable of its own.
    unsafe { found.write(psk.map_or(ptr::null_mut(), |psk| session(ssl, &psk))) };
    1
}

unsafe extern "C" fn use_session(
    ssl: *mut SSL,
    _hash: *const EVP_MD,
    identity: *mut *const c_uchar,
    len: *mut usize,
    found: *mut *mut SSL_SESSION,
) -> c_int {
    // SAFETY: OpenSSL calls from within a handshake step, so the connection is alive.
    let ssl = unsafe { SslRef::from_ptr(ssl) };
    let Some(psk) = ssl.ex_data(*KEYS.wait()).and_then(|keys| keys.psk.as_ref()) else { return 0 };
    let session = session(ssl, psk);
    // SAFETY: OpenSSL passes the addresses of its variables. The identity lives with `ssl`.
    unsafe {
        identity.write(psk.identity.as_ptr());
        len.write(psk.identity.len());
        found.write(session);
    }
    (!session.is_null()).into()
}
