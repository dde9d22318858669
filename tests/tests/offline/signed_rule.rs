//! Runs the runner's verifier on documents that are signed in memory.

use rulebound_core::{Dialect, Reason};
use rulebound_plan::{
    documents::{Backend, Document, Plan},
    signing::{SignedDocument, SigningKey, TrustedKeys},
};
use rulebound_store::StoredDocument;
use rulebound_tests::harness::{CompiledRule, OfflineDeployment};

pub struct SignedRule {
    pub plan: Plan,
    /// The rule version and the snapshots that `plan` attests.
    attested_documents: Vec<StoredDocument>,
    compiler_key: SigningKey,
    trust: TrustedKeys,
}

pub fn list_engines() -> impl Iterator<Item = (Dialect, Backend)> {
    Dialect::ALL.iter().flat_map(|dialect| Backend::ALL.iter().map(|backend| (*dialect, *backend)))
}

fn sign_document<T: Document>(document: &T, key: &SigningKey) -> StoredDocument {
    StoredDocument::from_export(T::KIND, SignedDocument::sign(document, key, "test").unwrap())
}

impl SignedRule {
    /// Compiles the first rule of `flow`, and signs its documents with new keys.
    pub fn compile(flow: &str, dialect: Dialect, backend: Backend) -> Self {
        let CompiledRule { plan, version, snapshots } =
            OfflineDeployment::new(flow, dialect).with_backend(backend).compile_rules().unwrap().remove(0);
        let [compiler_key, runner_key] = [(); 2].map(|()| SigningKey::generate().unwrap());
        let trust = TrustedKeys {
            compiler_keys: vec![compiler_key.get_public_key()],
            runner_keys: vec![runner_key.get_public_key()],
        };
        let snapshots = snapshots.iter().map(|snapshot| sign_document(snapshot, &runner_key));
        let attested_documents = snapshots.chain([sign_document(&version, &compiler_key)]).collect();
        Self { plan, attested_documents, compiler_key, trust }
    }

    /// Signs `plan` with the trusted compiler key, and verifies it against this rule's documents.
    pub fn verify_plan(&self, plan: &Plan) -> Result<(), Reason> {
        let signed_plan = SignedDocument::sign(plan, &self.compiler_key, "test").unwrap();
        let plan_id = signed_plan.id;
        let documents =
            self.attested_documents.iter().cloned().chain([StoredDocument::from_export(Plan::KIND, signed_plan)]);
        rulebound_runner::verify_plan(&documents.collect(), &self.trust, plan_id)
            .map(drop)
            .map_err(|error| error.reason)
    }
}
