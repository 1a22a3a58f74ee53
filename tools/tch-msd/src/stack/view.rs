//! A TIFF as the decoder should see it: with a chosen page as its first, and that page as plain samples.
//!
//! The `tiff` crate reaches a page only through all earlier ones, refuses palettes, and knows no page without a header.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use tiff::decoder::{Decoder, Limits};
use tiff::tags::Tag;

pub struct View<'a> {
    file: &'a File,
    position: u64,
    /// Added to every position.
    pub shift: u64,
    /// Bytes that stand in for the file's, each with its position.
    patches: Vec<(u64, u8)>,
}

impl Read for View<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let start = self.position.saturating_add(self.shift);
        let count = self.file.read_at(buffer, start)?;
        for &(position, byte) in
            self.patches.iter().filter(|patch| (start..start + count as u64).contains(&patch.0))
        {
            buffer[(position - start) as usize] = byte;
        }
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for View<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::Current(step) => self.position.saturating_add_signed(step),
            SeekFrom::End(step) => self.file.metadata()?.len().saturating_add_signed(step),
        };
        Ok(self.position)
    }
}

pub type PageDecoder<'a> = Decoder<BufReader<View<'a>>>;

/// How a file writes its numbers.
#[derive(Clone, Copy)]
pub struct Encoding {
    is_big_endian: bool,
    /// The bytes of an offset: 4, or 8 in a BigTIFF. The first page's offset stands at that position too.
    word: u64,
}

impl Encoding {
    /// `None` for a file that is no TIFF.
    pub fn of(file: &File) -> Option<Self> {
        let mut magic = [0; 4];
        file.read_exact_at(&mut magic, 0).ok()?;
        match magic {
            [b'I', b'I', version @ (42 | 43), 0] | [b'M', b'M', 0, version @ (42 | 43)] => {
                Some(Self { is_big_endian: magic[0] == b'M', word: if version == 42 { 4 } else { 8 } })
            }
            _ => None,
        }
    }

    /// Each byte's position in a number of this length, from the least significant.
    fn places(self, at: u64, length: u64) -> impl Iterator<Item = u64> {
        (0..length).map(move |byte| at + if self.is_big_endian { length - 1 - byte } else { byte })
    }

    fn number(self, bytes: &[u8]) -> u64 {
        self.places(0, bytes.len() as u64)
            .zip(0..)
            .map(|(at, byte)| u64::from(bytes[at as usize]) << (8 * byte))
            .sum()
    }

    fn read(self, file: &File, at: u64, length: u64) -> Result<u64> {
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, at)?;
        Ok(self.number(&bytes))
    }

    pub fn first_header(self, file: &File) -> Result<u64> {
        self.read(file, self.word, self.word)
    }

    /// A decoder of the page with this header, which it takes for grey, and the page's true photometric code.
    /// `replaced` are other values for tags of one number.
    pub fn decoder<'a>(
        self,
        file: &'a File,
        header: u64,
        replaced: &[(Tag, u32)],
    ) -> Result<(PageDecoder<'a>, u64)> {
        const SHORT: u64 = 3;
        const LONG: u64 = 4;
        let (count_bytes, entry_bytes) = (if self.word == 4 { 2 } else { 8 }, 4 + 2 * self.word);
        let count = self.read(file, header, count_bytes)?.min(4096);
        let mut entries = vec![0; (count * entry_bytes) as usize];
        file.read_exact_at(&mut entries, header + count_bytes)?;
        // Where an entry's type and its value stand.
        let places_of = |tag: Tag| {
            let is_it = |entry: &[u8]| self.number(&entry[..2]) == u64::from(tag.to_u16());
            let index = entries.chunks(entry_bytes as usize).position(is_it);
            let entry = header
                + count_bytes
                + index.with_context(|| format!("a page's header has no {tag:?}"))? as u64 * entry_bytes;
            anyhow::Ok((entry + 2, entry + 4 + self.word))
        };
        let (kind, value) = places_of(Tag::PhotometricInterpretation)?;
        let photometric = self.read(file, value, if self.read(file, kind, 2)? == SHORT { 2 } else { 4 })?;

        let patch = |at, length, number: u64| self.places(at, length).zip(number.to_le_bytes());
        let mut patches: Vec<_> = patch(self.word, self.word, header).collect();
        for &(tag, number) in replaced.iter().chain(&[(Tag::PhotometricInterpretation, 1)]) {
            let (kind, value) = places_of(tag)?;
            patches.extend(patch(kind, 2, LONG).chain(patch(value, 4, number.into())));
        }
        let decoder = Decoder::new(BufReader::new(View { file, position: 0, shift: 0, patches }))?;
        // `page.rs` holds sizes against the file's length instead.
        let mut limits = Limits::default();
        (limits.intermediate_buffer_size, limits.ifd_value_size) =
            (usize::MAX, file.metadata()?.len() as usize);
        Ok((decoder.with_limits(limits), photometric))
    }
}
