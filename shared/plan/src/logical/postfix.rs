//! Stores a tree as a list in postfix order, so that its depth does not become the depth of the JSON.

/// Bounds recursion over a stored tree. The compiler's own limits keep every tree well below it.
pub const MAX_TREE_DEPTH: usize = 2_048;

/// Rebuilds a tree from its nodes in postfix order.
pub struct TreeBuilder<Tree> {
    /// Each with its depth.
    stack: Vec<(Tree, usize)>,
}

impl<Tree> TreeBuilder<Tree> {
    pub fn new() -> Self {
        Self { stack: Vec::new() }
    }

    /// Replaces the last `child_count` trees by their parent.
    pub fn push(
        &mut self,
        child_count: usize,
        build_parent: impl FnOnce(Vec<Tree>) -> Option<Tree>,
    ) -> Result<(), String> {
        let build_error = || format!("a node with {child_count} operands is malformed");
        let start = self.stack.len().checked_sub(child_count).ok_or_else(build_error)?;
        let (children, depths): (Vec<_>, Vec<usize>) = self.stack.drain(start..).unzip();
        let depth = depths.into_iter().max().unwrap_or(0) + 1;
        if depth > MAX_TREE_DEPTH {
            return Err(format!("a tree is deeper than the limit of {MAX_TREE_DEPTH} levels"));
        }
        self.stack.push((build_parent(children).ok_or_else(build_error)?, depth));
        Ok(())
    }

    pub fn finish(mut self) -> Result<Tree, String> {
        let root_count = self.stack.len();
        let root = self.stack.pop().filter(|_| root_count == 1);
        root.map(|(tree, _)| tree).ok_or_else(|| format!("a tree has {root_count} roots, expected 1"))
    }
}
