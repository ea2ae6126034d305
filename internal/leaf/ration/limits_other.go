//go:build !linux

package ration

func descriptorLimit() int64 { return unlimited }

func addressLimit() int64 { return unlimited }

func readMappingLimit() (limit int64, known bool) { return unlimited, true }

func readMemoryLimit() (limit int64, known bool) { return unlimited, true }

func mapped() int64 { return 0 }
