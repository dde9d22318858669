//! `key_hash`, and the keyed hash of a mask. Both give SHA-256 digests in lowercase hexadecimal.

use hmac::{Hmac, KeyInit, Mac};
use rulebound_core::{Reason, Result};
use sha2::{Digest, Sha256};

use crate::{
    Arguments, FallibleArray,
    format::encode_hex,
    operands::{Kernel, Operands, TextReader, box_kernel},
    rows::Rows,
};

const HEX_DIGEST_BYTES: usize = 64;

/// The state of HMAC-SHA-256 after its key. Deliberately not `Debug`.
#[derive(Clone)]
pub struct MaskingKey(Hmac<Sha256>);

impl MaskingKey {
    pub fn new(secret: &[u8]) -> Result<Self> {
        let hmac = Hmac::new_from_slice(secret);
        Ok(Self(hmac.map_err(|_| Reason::InvalidConfig.with_message("the masking secret has an invalid length"))?))
    }
}

pub fn compile_keyed_hash(arguments: &Arguments) -> Result<Kernel> {
    let MaskingKey(keyed_hmac) = arguments.masking_key.clone().ok_or_else(|| {
        Reason::InvalidConfig.with_message(
            "`method: hash` needs a secret that never changes: set `masking.secret_env` or `masking.secret_file` in \
             the runner's configuration",
        )
    })?;
    Ok(box_kernel(move |operands| {
        let text = operands.get_text(0)?;
        compute_digests(&operands.get_rows(), |row| {
            keyed_hmac.clone().chain_update(text.get_value(row)).finalize().into_bytes().into()
        })
    }))
}

/// Hashes each operand as `length:text`, or as `-` if it is NULL.
pub fn hash_key(operands: &Operands) -> Result<FallibleArray> {
    let parts = operands.arrays.iter().map(|array| TextReader::new(array)).collect::<Result<Vec<_>>>()?;
    compute_digests(&Rows { count: operands.row_count, nulls: None }, |row| {
        let mut hasher = Sha256::new();
        for part in &parts {
            match part.get_nullable(row) {
                Some(text) => {
                    hasher.update(itoa::Buffer::new().format(text.chars().count()));
                    hasher.update(":");
                    hasher.update(text);
                }
                None => hasher.update("-"),
            }
        }
        hasher.finalize().into()
    })
}

fn compute_digests(rows: &Rows, compute_digest: impl Fn(usize) -> [u8; 32]) -> Result<FallibleArray> {
    rows.compute_text(rows.count * HEX_DIGEST_BYTES, |row, output| {
        output.extend_from_slice(compute_digest(row).map(encode_hex).as_flattened());
        Ok(())
    })
}
