//! The axes along which a file's pages lie.

/// Each axis's letter and length, from the slowest. `C` is the channels, and `Z` the depth.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Axes(pub Vec<(char, usize)>);

impl Axes {
    /// Pages that nothing describes.
    pub fn plain(pages: usize) -> Self {
        Self(vec![('I', pages)])
    }

    pub fn pages(&self) -> usize {
        self.0.iter().fold(1, |product, axis| product.saturating_mul(axis.1))
    }

    pub fn length(&self, letter: char) -> usize {
        self.0.iter().find(|axis| axis.0 == letter).map_or(1, |axis| axis.1)
    }

    /// The axis whose slices are neighbours: Z, or else the fastest that there is.
    fn depth_axis(&self) -> Option<usize> {
        let find =
            |fits: fn(char) -> bool| self.0.iter().rposition(|&(letter, length)| length > 1 && fits(letter));
        find(|letter| letter == 'Z').or(find(|letter| letter != 'C'))
    }

    pub fn depth(&self) -> usize {
        self.depth_axis().map_or(1, |axis| self.0[axis].1)
    }

    /// Those of all channels count as one.
    pub fn slices(&self) -> usize {
        self.pages() / self.length('C')
    }

    /// Slices are numbered volume after volume.
    pub fn page(&self, slice: usize, channel: usize) -> usize {
        let (mut volume, mut page, mut stride) = (slice / self.depth(), 0, 1);
        for (axis, &(letter, length)) in self.0.iter().enumerate().rev() {
            page += stride
                * match letter {
                    'C' => channel,
                    _ if Some(axis) == self.depth_axis() => slice % length,
                    _ => {
                        let rest = volume / length;
                        std::mem::replace(&mut volume, rest) % length
                    }
                };
            stride *= length;
        }
        page
    }

    /// The channels keep their place, or become the fastest axis.
    pub fn with_channels(&self, channels: usize) -> Self {
        let mut axes = self.0.clone();
        match axes.iter().position(|&(letter, length)| letter == 'C' && length > 1) {
            Some(place) if channels > 1 => axes[place].1 = channels,
            _ if channels == self.length('C') => {}
            _ => {
                axes.retain(|axis| axis.0 != 'C');
                axes.extend((channels > 1).then_some(('C', channels)));
            }
        }
        Self(axes)
    }
}
