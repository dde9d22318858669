//! Authentication and authorization of callers.

use std::sync::Arc;

use rulebound_api::to_status;
use rulebound_core::{Reason, Result, ensure, keywords, names::Label};
use rulebound_plan::documents::Id;
use serde::Deserialize;
use subtle::ConstantTimeEq;
use tonic::{Request, Status, service::Interceptor};

keywords! {
    /// Every role includes `viewer`.
    pub enum Role {
        Viewer = "viewer",
        Author = "author",
        Publisher = "publisher",
        Operator = "operator",
    }
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CallerConfig {
    pub name: String,
    pub token_sha256: Option<Id>,
    /// A DNS name in the client's certificate.
    pub certificate_name: Option<String>,
    pub roles: Vec<Role>,
    /// `None` grants access to every datasource.
    pub datasources: Option<Vec<Label>>,
    #[serde(default)]
    pub row_values: bool,
}

/// An authenticated caller.
#[derive(Clone)]
pub struct Caller(Arc<CallerConfig>);

impl Caller {
    /// The user of a CLI that hosts the services in process. That user can read the signing keys, so has every role.
    pub fn new_local(name: String) -> Self {
        let roles = Role::ALL.to_vec();
        Self(Arc::new(CallerConfig {
            name,
            token_sha256: None,
            certificate_name: None,
            roles,
            datasources: None,
            row_values: true,
        }))
    }

    /// Splits a request into its caller and message, if the caller has `role`.
    pub fn authorize_request<T>(request: Request<T>, role: Role) -> Result<(Self, T)> {
        let caller = Self::from_request(&request)?;
        caller.require_role(role)?;
        Ok((caller, request.into_inner()))
    }

    pub fn from_request<T>(request: &Request<T>) -> Result<Self> {
        request
            .extensions()
            .get::<Self>()
            .cloned()
            .ok_or_else(|| Reason::Unauthenticated.with_message("the call has no identity"))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn require_role(&self, role: Role) -> Result<()> {
        let is_granted = self.0.roles.iter().any(|granted_role| *granted_role == role || role == Role::Viewer);
        ensure!(is_granted, PermissionDenied, "`{}` lacks the {role} role", self.name());
        Ok(())
    }

    pub fn require_row_values(&self) -> Result<()> {
        ensure!(self.0.row_values, PermissionDenied, "`{}` lacks the `row_values` permission", self.name());
        Ok(())
    }

    pub fn can_access_datasources(&self, datasources: &[Label]) -> bool {
        self.0.datasources.as_ref().is_none_or(|allowed| datasources.iter().all(|name| allowed.contains(name)))
    }

    /// For operations that affect every deployment.
    pub fn require_all_datasources(&self) -> Result<()> {
        ensure!(self.0.datasources.is_none(), PermissionDenied, "`{}` is limited to some datasources", self.name());
        Ok(())
    }

    pub fn require_datasources(&self, datasources: &[Label]) -> Result<()> {
        ensure!(
            self.can_access_datasources(datasources),
            PermissionDenied,
            "`{}` is limited to other datasources",
            self.name()
        );
        Ok(())
    }
}

/// Attaches a [`Caller`] to each request, or rejects it.
#[derive(Clone)]
pub enum Authenticator {
    Configured(Arc<[Caller]>),
    Local(Caller),
}

impl Authenticator {
    pub fn from_config(callers: &[CallerConfig]) -> Result<Self> {
        ensure!(
            !callers.is_empty(),
            InvalidConfig,
            "no caller is configured: add a `[[callers]]` entry; `rulebound token` generates one"
        );
        for caller in callers {
            let name = &caller.name;
            ensure!(
                caller.token_sha256.is_some() != caller.certificate_name.is_some(),
                InvalidConfig,
                "caller `{name}` needs one of `token_sha256` and `certificate_name`"
            );
            let has_same_credential = |other: &&CallerConfig| {
                (other.token_sha256, &other.certificate_name) == (caller.token_sha256, &caller.certificate_name)
            };
            ensure!(
                callers.iter().filter(has_same_credential).count() == 1,
                InvalidConfig,
                "caller `{name}` shares its credential with another"
            );
            ensure!(
                caller.token_sha256 != Some(Id::hash_bytes("")),
                InvalidConfig,
                "caller `{name}` has the hash of an empty token"
            );
        }
        Ok(Self::Configured(callers.iter().cloned().map(Arc::new).map(Caller).collect()))
    }
}

impl Interceptor for Authenticator {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let caller = match self {
            Self::Local(caller) => Some(&*caller),
            Self::Configured(callers) => match request.metadata().get("authorization") {
                Some(header) => find_caller_by_token(callers, header.to_str().unwrap_or_default()),
                None => find_caller_by_certificate(callers, &request),
            },
        };
        let caller = caller
            .cloned()
            .ok_or_else(|| {
                Reason::Unauthenticated.with_message("the call needs a known bearer token or client certificate")
            })
            .map_err(to_status)?;
        request.extensions_mut().insert(caller);
        Ok(request)
    }
}

fn find_caller_by_token<'a>(callers: &'a [Caller], header: &str) -> Option<&'a Caller> {
    let (_, token) = header.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))?;
    let presented = Id::hash_bytes(token.trim());
    let matches = |caller: &Caller| caller.0.token_sha256.is_some_and(|expected| expected.0.ct_eq(&presented.0).into());
    callers.iter().fold(None, |found, caller| if matches(caller) { Some(caller) } else { found })
}

/// TLS has already verified the chain against `tls.client_ca_file`.
fn find_caller_by_certificate<'a>(callers: &'a [Caller], request: &Request<()>) -> Option<&'a Caller> {
    let chain = request.peer_certs()?;
    let certificate = webpki::EndEntityCert::try_from(chain.first()?).ok()?;
    let has_dns_name =
        |name: &String| certificate.valid_dns_names().any(|dns_name| dns_name.eq_ignore_ascii_case(name));
    callers.iter().find(|caller| caller.0.certificate_name.as_ref().is_some_and(has_dns_name))
}
