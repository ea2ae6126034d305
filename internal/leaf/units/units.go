// Package units picks the unit in which a figure is shown.
package units

import (
	"fmt"
	"math"
	"strconv"
)

var byteUnits = []string{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"}

// Scale expresses value in the largest of the units that it reaches. The value
// is given in the first unit, and each is step times the one before.
func Scale(value, step float64, units ...string) (float64, string) {
	for len(units) > 1 && math.Abs(value) >= step {
		value, units = value/step, units[1:]
	}
	return value, units[0]
}

// ScaleBytes is [Scale] for a count of bytes.
func ScaleBytes(n float64) (float64, string) { return Scale(n, 1024, byteUnits...) }

// ExactBytes writes a count of bytes in the largest unit that divides it, as a
// user would type it in a setting.
func ExactBytes[N int | int64](n N) string {
	unit := 0
	for ; n != 0 && n%1024 == 0 && byteUnits[unit] != "GiB"; unit++ {
		n /= 1024
	}
	return fmt.Sprintf("%d %s", n, byteUnits[unit])
}

// Round keeps three significant digits.
func Round(value float64) float64 {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'g', 3, 64), 64)
	return rounded
}
