//! The group checksums of a full run on `arrow`, packed into records. A row for each group would cost as much to write as
//! the target. Later runs leave the pages unchanged, and override their entries with rows.

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use bytes::{Buf, BufMut};
use rulebound_core::{Reason, Result};
use serde::{Deserialize, Serialize};

use crate::checkpoints::{Checksum, GroupChecksum};

/// The most groups in a page.
pub const PAGE_GROUPS: usize = 4_096;
/// A checksum has 52 bits. The 4 above them hold the size of the distance from the previous group.
const CHECKSUM_BYTES: usize = 7;

/// The first group of each page, in order.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct PageDirectory(pub(crate) Vec<i64>);

impl PageDirectory {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The index of the only page that may have `group`.
    pub(crate) fn find_page(&self, group: i64) -> Option<usize> {
        self.0.partition_point(|first_group| *first_group <= group).checked_sub(1)
    }
}

/// Canonical JSON cannot represent every 64-bit integer.
impl From<PageDirectory> for String {
    fn from(PageDirectory(groups): PageDirectory) -> Self {
        encode_page(&groups.into_iter().map(|group| (group, Checksum::default())).collect::<Vec<_>>())
    }
}

impl TryFrom<String> for PageDirectory {
    type Error = rulebound_core::Error;

    fn try_from(text: String) -> Result<Self> {
        Ok(Self(decode_page(&text)?.into_iter().map(|(group, _)| group).collect()))
    }
}

pub(crate) fn encode_page(groups: &[GroupChecksum]) -> String {
    let (mut bytes, mut previous) = (Vec::with_capacity(9 * groups.len()), 0);
    for (group, checksum) in groups {
        let distance = group.wrapping_sub(previous).cast_unsigned();
        let distance_bytes = 8 - distance.leading_zeros() / 8;
        bytes.put_uint_le(i64::from(*checksum).cast_unsigned() | u64::from(distance_bytes) << 52, CHECKSUM_BYTES);
        bytes.put_uint_le(distance, distance_bytes as usize);
        previous = *group;
    }
    STANDARD_NO_PAD.encode(bytes)
}

pub(crate) fn decode_page(text: &str) -> Result<Vec<GroupChecksum>> {
    let decode = || {
        let bytes = STANDARD_NO_PAD.decode(text).ok()?;
        let (mut remaining, mut groups, mut group) = (bytes.as_slice(), Vec::with_capacity(bytes.len() / 8), 0_i64);
        while !remaining.is_empty() {
            let header = remaining.try_get_uint_le(CHECKSUM_BYTES).ok()?;
            let distance_bytes = Some((header >> 52) as usize).filter(|size| *size <= 8)?;
            group = group.wrapping_add(remaining.try_get_uint_le(distance_bytes).ok()?.cast_signed());
            groups.push((group, Checksum::from(header.cast_signed())));
        }
        Some(groups)
    };
    decode().ok_or_else(|| {
        Reason::DatabaseError.with_message("a checkpoint in the state schema is corrupt; run once with `--full`")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_keeps_extreme_groups_and_checksums() {
        let groups = [(i64::MIN, -1), (-1, 0), (0, 1), (1, 1 << 51), (300, 7), (i64::MAX, 9)];
        let groups = groups.map(|(group, checksum)| (group, Checksum::from(checksum)));
        assert!(decode_page(&encode_page(&groups)).unwrap() == groups);
        assert!(decode_page("AAAA").is_err());
    }
}
