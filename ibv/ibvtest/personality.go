package ibvtest

// A Personality is a kind of adapter, as a program sees it through package
// rdmacore. Each was read from its driver's source, and none was measured.
type Personality struct {
	Name   string
	Config Config
}

// Personalities returns the adapters that differ in ways a program must allow for.
func Personalities() []Personality {
	return []Personality{
		{"mlx5", Config{MLX5Rings: true, MaxInline: mlx5MaxInline}},
		// An E810 in RoCE mode, under rdma-core before 44. Package rdmacore joins
		// inline entries for it, but the contract does not promise that.
		{"irdma", Config{InlineFirstEntryOnly: true, QPOverhead: 16 << 10, MaxInline: 101, MaxSGE: 13, NoSRQ: true, NoAtomics: true}},
		// MANA grants any inline size and then ignores the flag, so rdmacore grants
		// none. Its CQs are no deeper than its QPs, by a figure of the firmware's.
		{"mana", Config{MaxInline: -1, NoSRQ: true, NoAtomics: true, RefusesLatePosts: true, MaxCQEntries: 4096}},
		{"hfi1", Config{MaxInline: -1, MaxQP: 32768, MaxCQEntries: 0x2fffff}},
		{"erdma", Config{IWARP: true, IPv4Only: true, MaxInline: 96, MaxSGE: 6, NoSRQ: true}},
		{"bnxt_re", Config{NoLastWQEEvent: true, QPOverhead: 32 << 10, MaxInline: 96, MaxSGE: 6}},
	}
}
