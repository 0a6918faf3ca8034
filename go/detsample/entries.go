// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"math/bits"
	"sort"
)

// entry is one pair of a string-to-string map. The contract and the digest both
// read maps in the bytewise order of their keys, so a map is held as a sorted
// list of these.
type entry struct{ key, value string }

// An index into at most MaxEntries items rides in the low byte of a sort key.
const indexBits = 8

// entriesOf appends a map of at most MaxEntries pairs to dst, in order.
func entriesOf(dst []entry, pairs map[string]string) []entry {
	var buffer [MaxEntries]entry
	unsorted := buffer[:0]
	for key, value := range pairs {
		unsorted = append(unsorted, entry{key, value})
	}
	return appendSorted(dst, unsorted)
}

// appendSorted appends at most MaxEntries entries to dst, in order.
func appendSorted(dst, entries []entry) []entry {
	var buffer [MaxEntries]uint64
	order := buffer[:len(entries)]
	allIDs := true
	for i, e := range entries {
		rank, ok := idRank(e.key)
		order[i], allIDs = rank<<indexBits|uint64(i), allIDs && ok
	}
	if !allIDs {
		dst = append(dst, entries...)
		added := dst[len(dst)-len(entries):]
		sort.Slice(added, func(i, j int) bool { return added[i].key < added[j].key })
		return dst
	}
	sortKeys(order)
	for _, key := range order {
		dst = append(dst, entries[uint8(key)])
	}
	return dst
}

// idRank packs Tail or up to ten digits into a number that sorts as they do.
func idRank(key string) (rank uint64, ok bool) {
	if key == Tail {
		return 1 << 40, true
	}
	if len(key) > 10 {
		return 0, false
	}
	for i := 0; i < len(key); i++ {
		digit := key[i] - '0'
		if digit > 9 {
			return 0, false
		}
		rank = rank<<4 | uint64(digit+1)
	}
	return rank << (4 * (10 - len(key))), true
}

// sortKeys is a merge sort of at most MaxEntries keys. Package sort, with its
// calls and unpredictable branches, would take as long as all the arithmetic.
func sortKeys(keys []uint64) {
	var buffer [MaxEntries]uint64
	from, to := keys, buffer[:len(keys)]
	for width := 1; width < len(keys); width *= 2 {
		for start := 0; start < len(keys); start += 2 * width {
			middle, end := atMost(start+width, len(keys)), atMost(start+2*width, len(keys))
			left, right, out := start, middle, start
			for ; left < middle && right < end; out++ {
				_, takeRight := bits.Sub64(from[right], from[left], 0)
				to[out] = from[left] ^ (from[left]^from[right])&-takeRight
				left, right = left+1-int(takeRight), right+int(takeRight)
			}
			if left == middle {
				left = right
			}
			for ; out < end; out, left = out+1, left+1 {
				to[out] = from[left]
			}
		}
		from, to = to, from
	}
	copy(keys, from)
}

func atMost(n, limit int) int {
	if n > limit {
		return limit
	}
	return n
}
