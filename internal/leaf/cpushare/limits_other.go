//go:build !linux

package cpushare

import "runtime"

func cores() int     { return runtime.NumCPU() }
func quota() float64 { return 0 }
