"""Packs a full cluster by counting, where the greedy search fails and the exact one is too large.

A large cluster has few kinds of rack, and a job few kinds of piece that must stay in one rack. A pattern says
how many pieces of each kind one rack holds, and choosing patterns is the cutting-stock problem.

pieces          cuts the job into pieces, and into the sets of them that must share a wider domain
capacity        states what each rack can hold as a few linear limits
packing         is the problem in numbers alone
knapsack        finds each rack's most valuable pattern, given a price for each piece
program         is the linear program over patterns, whose prices also prove bounds
rounding        turns its fractions into a whole pattern for each rack
blocks          takes the place of rounding where sets or limits tie the racks of a block together
block_patterns  finds each block's most valuable filling, for `blocks`
exchanging      finds room for the items that `blocks` left over, by changing many blocks at once
repacking       finds room for the pieces that rounding left over
packer          runs those seven
placing         puts each rack's pieces on its hosts
solver          runs all of these, to find a plan, to save bins, or to prove that neither can be done

The code says "bin" for rack, since it packs the narrowest level that the job constrains, or else the hosts.
Every limit holds for every valid plan, so a bound is a proof. Not every pattern within the limits fits its
hosts, so a packing is only a proposal until `placing` has followed it.
"""
