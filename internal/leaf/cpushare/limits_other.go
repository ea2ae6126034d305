//go:build !linux

package cpushare

import "runtime"

func cores() int { return runtime.NumCPU() }

func quota() (limit float64, known bool) { return 0, false }
