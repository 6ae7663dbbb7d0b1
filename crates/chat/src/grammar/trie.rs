//! Shows llguidance the bytes of each token, for byte-level and SentencePiece tokenizers.

use std::{collections::HashMap, sync::Arc};

use llguidance::toktrie::{TokRxInfo, TokTrie, TokenizerEnv};

use super::Stops;
use crate::vocabulary::Vocabulary;

const MARKER: u8 = TokTrie::SPECIAL_TOKEN_MARKER;

pub struct Trie {
    trie: TokTrie,
    vocabulary: Arc<Vocabulary>,
}

impl Trie {
    pub fn new(vocabulary: Arc<Vocabulary>, stops: &Stops) -> Result<Self, String> {
        let spelling = Spelling::of(&vocabulary)?;
        let size = u32::try_from(vocabulary.size()).map_err(|error| error.to_string())?;
        let word = |id| {
            if vocabulary.is_special(id) || stops.all.contains(&id) {
                return [&[MARKER], format!("<[{id}]>").as_bytes()].concat();
            }
            // An empty word is never allowed. The marker is in no valid UTF-8, so nothing is lost with it.
            let bytes = vocabulary.tokenizer().id_to_token(id).map(|token| spelling.bytes(&token));
            bytes.filter(|bytes| !bytes.contains(&MARKER)).unwrap_or_default()
        };
        let words: Vec<_> = (0..size).map(word).collect();
        Ok(Self { trie: TokTrie::from(&TokRxInfo::new(size, stops.closing), &words), vocabulary })
    }

    /// The tokenizer's own ids for `text`, unless it would add a space or normalize, and so spell other bytes.
    fn tokenize_exactly(&self, text: &str) -> Vec<u32> {
        let escaped = self.vocabulary.escape(text);
        [Vocabulary::encode, Vocabulary::encode_continuation]
            .into_iter()
            .filter_map(|encode| encode(&self.vocabulary, &escaped).ok())
            .find(|ids| ids.iter().flat_map(|&id| self.trie.token(id)).eq(text.as_bytes()))
            .unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()))
    }
}

impl TokenizerEnv for Trie {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| self.tokenize_exactly(text))
    }
}

/// How a vocabulary writes bytes.
enum Spelling {
    /// A printable character stands for each byte.
    ByteLevel(HashMap<char, u8>),
    /// `▁` is a space and, with a fallback, `<0x0A>` is a byte.
    SentencePiece { byte_fallback: bool },
}

impl Spelling {
    fn of(vocabulary: &Vocabulary) -> Result<Self, String> {
        let decoder =
            serde_json::to_string(&vocabulary.tokenizer().get_decoder()).map_err(|error| error.to_string())?;
        let has = |stage: &str| decoder.contains(&format!(r#""type":"{stage}""#));
        if has("ByteLevel") {
            let (printable, other): (Vec<u8>, Vec<u8>) =
                (0..=u8::MAX).partition(|byte| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..));
            let printable = printable.into_iter().map(|byte| (char::from(byte), byte));
            Ok(Self::ByteLevel(printable.chain(('\u{100}'..).zip(other)).collect()))
        } else if has("ByteFallback") || has("Metaspace") {
            Ok(Self::SentencePiece { byte_fallback: has("ByteFallback") })
        } else {
            Err("only byte-level and SentencePiece tokenizers can be constrained; switch constraints off".into())
        }
    }

    fn bytes(&self, token: &str) -> Vec<u8> {
        match self {
            Self::ByteLevel(alphabet) => {
                let bytes: Option<_> = token.chars().map(|character| alphabet.get(&character).copied()).collect();
                // An added token is plain text.
                bytes.unwrap_or_else(|| token.into())
            }
            Self::SentencePiece { byte_fallback } => {
                let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
                let digits = digits.filter(|digits| *byte_fallback && digits.len() == 2);
                match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
                    Some(byte) => vec![byte],
                    None => token.replace('▁', " ").into_bytes(),
                }
            }
        }
    }
}
