//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

// The vendor ids that ibv_query_device reports.
const (
	vendorMellanoxOUI = 0x02c9 // mlx4, mlx5
	vendorMellanox    = 0x15b3
	vendorIntel       = 0x8086 // irdma; hfi1 reports another
	vendorBroadcom    = 0x14e4 // bnxt_re
	vendorQLogic      = 0x1077 // qedr
	vendorChelsio     = 0x1425 // cxgb4
	vendorAlibaba     = 0x1ded // erdma
	vendorHuawei      = 0x19e5 // hns
	vendorPensando    = 0x1dd8 // ionic
	vendorRXE         = 0xffffff
	vendorSIW         = 0x626d74
)

// traits are what a driver's source says and no attribute does. The zero value
// is safe for any driver.
type traits struct {
	// inline bounds the inline size that the driver is asked for and believed to
	// grant. MANA grants any size and then ignores the flag, and may report no
	// vendor, so only a known driver has any.
	inline  int
	lastWQE lastWQESupport
	// qpOverhead is for the spare send entries: 258 of 32 bytes on irdma and 128
	// of 128 on bnxt_re, both rounded up with the rest to a power of two.
	qpOverhead int
}

var vendorTraits = map[uint32]traits{
	vendorMellanoxOUI: {inline: maxInline, lastWQE: lastWQEAlways},
	vendorMellanox:    {inline: maxInline, lastWQE: lastWQEAlways},
	vendorHuawei:      {inline: maxInline, lastWQE: lastWQEAlways},
	vendorBroadcom:    {inline: maxInline, lastWQE: lastWQENotOnFlush, qpOverhead: 32 << 10},
	vendorQLogic:      {inline: maxInline, lastWQE: lastWQENotOnFlush},
	vendorIntel:       {inline: maxInline, qpOverhead: 16 << 10},
	vendorChelsio:     {inline: maxInline},
	vendorAlibaba:     {inline: maxInline},
	vendorPensando:    {inline: maxInline},
	vendorRXE:         {inline: maxInline},
	vendorSIW:         {inline: maxInline},
}
