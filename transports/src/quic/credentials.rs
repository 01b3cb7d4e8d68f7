//! The key that every rank of a cluster holds, and its file (K1).

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;
use ring::rand::SystemRandom;
use rustls::crypto::ring::sign::any_eddsa_type;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::sign::CertifiedKey;

use crate::process::Descriptor;

/// How much of a file is read: a key takes 119 bytes.
const MAX_FILE_BYTES: u64 = 16 << 10;

/// What precedes the 32 secret bytes of an Ed25519 key in PKCS #8 (RFC 8410, section 7).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// A cluster's secret: an Ed25519 key. Nothing prints it.
#[derive(Clone)]
pub struct Credentials {
    /// The key, with its public half in place of a certificate.
    pub(super) key: Arc<CertifiedKey>,
    /// For secrets that must outlast a process.
    derivation: hmac::Key,
}

/// Why a file gave no credentials. No variant holds any of its content.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CredentialsError {
    /// It could not be opened or read.
    #[error("cannot read them: {0}; copy the cluster's file there, or make one with `accl credentials`")]
    Unreadable(#[from] io::Error),
    /// Users other than its owner have access to it.
    #[error("the file is open to other users (mode {0:04o}); run `chmod 600` on it")]
    Exposed(u32),
    /// It holds something else.
    #[error("the file holds no Ed25519 private key; make one with `accl credentials`")]
    Malformed,
}

impl Credentials {
    /// The text of a file with a new key, which only its owner may read.
    pub fn generate() -> io::Result<String> {
        let secret = ring::rand::generate::<[u8; 32]>(&SystemRandom::new())
            .map_err(|_| io::Error::other("the system gave no random numbers"))?;
        let key = BASE64_STANDARD.encode([PKCS8_PREFIX, &secret.expose()].concat());
        Ok(format!("-----BEGIN PRIVATE KEY-----\n{key}\n-----END PRIVATE KEY-----\n"))
    }

    /// Reads a file to which only its owner has access.
    pub fn load(path: &Path) -> Result<Self, CredentialsError> {
        let file = Descriptor::open(|| File::open(path))?;
        let mut text = Vec::new();
        (&*file).take(MAX_FILE_BYTES).read_to_end(&mut text)?;
        let credentials = Self::parse(&text)?;
        match file.metadata()?.permissions().mode() & 0o777 {
            mode if mode & 0o077 != 0 => Err(CredentialsError::Exposed(mode)),
            _ => Ok(credentials),
        }
    }

    /// Reads the text of a file.
    pub fn parse(text: &[u8]) -> Result<Self, CredentialsError> {
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let der = PrivatePkcs8KeyDer::from_pem_slice(text).map_err(|_| CredentialsError::Malformed)?;
        let key = any_eddsa_type(&der).map_err(|_| CredentialsError::Malformed)?;
        let public = CertificateDer::from(key.public_key().ok_or(CredentialsError::Malformed)?.to_vec());
        Ok(Self {
            key: Arc::new(CertifiedKey::new(vec![public], key)),
            derivation: hmac::Key::new(hmac::HMAC_SHA256, der.secret_pkcs8_der()),
        })
    }

    /// A key that depends only on these credentials and `purpose`.
    pub(super) fn derive(&self, purpose: &str) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&self.derivation, purpose.as_bytes()).as_ref())
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}
