//! Mutual TLS 1.3, in which each end accepts one public key: its own (K2).
//!
//! Keys are raw (RFC 7250), so there is no name to match and no date for a host's clock to get wrong.

use std::error::Error;
use std::sync::Arc;

use quinn_proto::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn_proto::{ConnectionError, TransportErrorCode};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::ring::cipher_suite;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::version::TLS13;
use rustls::{
    AlertDescription, CertificateError, DigitallySignedStruct, DistinguishedName, PeerIncompatible,
    SignatureScheme,
};

use super::Credentials;

/// The application protocol's name.
const ALPN: &[u8] = b"accl-peer/1";

/// The settings of both ends of a handshake.
pub(super) struct Tls {
    pub client: Arc<QuicClientConfig>,
    pub server: Arc<QuicServerConfig>,
}

impl Tls {
    pub fn new(credentials: &Credentials) -> Result<Self, Box<dyn Error + Send + Sync>> {
        let (client, server) = configure(credentials)?;
        Ok(Self { client: Arc::new(client.try_into()?), server: Arc::new(server.try_into()?) })
    }
}

/// Whether a handshake failed because either end found that the other has another key.
pub(super) fn keys_differ(cause: &ConnectionError) -> bool {
    let denied = TransportErrorCode::crypto(AlertDescription::AccessDenied.into());
    match cause {
        ConnectionError::TransportError(ours) => ours.code == denied,
        ConnectionError::ConnectionClosed(theirs) => theirs.error_code == denied,
        _ => false,
    }
}

/// Sessions are never resumed, so that every link starts with both proofs.
fn configure(
    credentials: &Credentials,
) -> Result<(rustls::ClientConfig, rustls::ServerConfig), rustls::Error> {
    let cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256];
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, as docs/security.md says")]
    let defaults = rustls::crypto::ring::default_provider();
    let provider = Arc::new(CryptoProvider { cipher_suites, ..defaults });
    let key = &credentials.key;
    let verifier = Arc::new(SameKey {
        public: key.end_entity_cert()?.to_vec(),
        algorithms: provider.signature_verification_algorithms,
    });

    let mut client = rustls::ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(verifier.clone())
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key.clone())));
    client.alpn_protocols = vec![ALPN.into()];
    (client.resumption, client.enable_sni) = (Resumption::disabled(), false);

    let mut server = rustls::ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key.clone())));
    server.alpn_protocols = vec![ALPN.into()];
    server.send_tls13_tickets = 0;

    Ok((client, server))
}

#[derive(Debug)]
struct SameKey {
    public: Vec<u8>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl SameKey {
    fn check(&self, presented: &CertificateDer<'_>) -> Result<(), rustls::Error> {
        // rustls reports this failure to the other end as `access_denied`.
        let differs = CertificateError::ApplicationVerificationFailure;
        if **presented == *self.public { Ok(()) } else { Err(differs.into()) }
    }
}

/// The methods that the verifiers of servers and of clients have in common.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            Err(PeerIncompatible::Tls13RequiredForQuic.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            verify_tls13_signature_with_raw_key(message, &self.public[..].into(), signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.check(presented).map(|()| ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for SameKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.check(presented).map(|()| ClientCertVerified::assertion())
    }

    verify_signatures!();
}

#[cfg(test)]
mod tests {
    use rustls::quic::{ClientConnection, Connection, ServerConnection, Version};
    use rustls::sign::CertifiedKey;

    use super::*;

    /// K2. Anybody who starts a handshake learns the public key.
    #[test]
    fn each_end_must_hold_the_private_key() {
        let [ours, other] =
            [(); 2].map(|()| Credentials::parse(Credentials::generate().unwrap().as_bytes()).unwrap());
        let mut pretender = other.clone();
        pretender.key = Arc::new(CertifiedKey::new(ours.key.cert.clone(), other.key.key.clone()));
        let invalid = |end, cause: CertificateError| Err((end, cause.into()));
        assert_eq!(handshake(&ours, &ours), Ok(()));
        assert_eq!(
            handshake(&ours, &other),
            invalid("client", CertificateError::ApplicationVerificationFailure)
        );
        assert_eq!(handshake(&ours, &pretender), invalid("client", CertificateError::BadSignature));
        assert_eq!(handshake(&pretender, &ours), invalid("server", CertificateError::BadSignature));
    }

    /// Runs a handshake in memory, and says which end broke it off.
    fn handshake(client: &Credentials, server: &Credentials) -> Result<(), (&'static str, rustls::Error)> {
        let (client, server) = (configure(client).unwrap().0.into(), configure(server).unwrap().1.into());
        let client = ClientConnection::new(client, Version::V1, "rank".try_into().unwrap(), vec![]).unwrap();
        let server = ServerConnection::new(server, Version::V1, vec![]).unwrap();
        let mut ends = [("client", Connection::from(client)), ("server", server.into())];
        for _ in 0..4 {
            let [(_, speaker), (name, hearer)] = &mut ends;
            loop {
                let mut bytes = Vec::new();
                let keys = speaker.write_hs(&mut bytes);
                if keys.is_none() && bytes.is_empty() {
                    break;
                }
                #[allow(deprecated, reason = "no message here spans two packet number spaces")]
                hearer.read_hs(&bytes).map_err(|error| (*name, error))?;
            }
            ends.reverse();
        }
        assert!(ends.iter().all(|(_, end)| !end.is_handshaking()));
        Ok(())
    }
}
