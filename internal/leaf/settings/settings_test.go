package settings

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// requireReads checks each spelling bare, and as env files and shells leave it.
func requireReads[T any](t *testing.T, parse func(string) (T, error), want T, spellings ...string) {
	t.Helper()
	for _, s := range spellings {
		for _, typed := range []string{s, " " + s + "\t", s + "\r", s + ",", `"` + s + `"`, "' " + s + ", '\r\n", "“" + s + "”\u00a0"} {
			got, err := parse(typed)
			require.NoError(t, err, "%q", typed)
			require.Equal(t, want, got, "%q", typed)
		}
	}
}

func requireRefuses[T any](t *testing.T, parse func(string) (T, error), message string, spellings ...string) {
	t.Helper()
	for _, s := range spellings {
		_, err := parse(s)
		require.ErrorContains(t, err, message, "%q", s)
	}
}

func TestSize(t *testing.T) {
	requireReads(t, Size, 512<<20, "512M", "512m", "512Mi", "512MB", "512mb", "512MiB", "512mib", "512 MiB", "0.5G", ".5g",
		"524288K", "536870912", "536870912B", "536870912 b", "0536870912", "5.36870912e+08")
	requireReads(t, Size, 1<<30, "1G", "1Gi", "1gb", "1.0 GiB")
	requireReads(t, Size, 3<<29, "1.5G")
	requireReads(t, Size, 2<<40, "2T", "2TiB")
	requireReads(t, Size, 102, "0.1K")
	requireReads(t, Size, math.MaxInt64, "9223372036854775807")
	requireRefuses(t, Size, "not a positive size", "", "0", "0M", "-1", "-1.5G", "M", "B", "lots", "5i", "5iB", "5MM", "5BB", "5Mbit", "5P",
		"1,5G", "1,024", "64.000", "1.5", "1.5B", "1 024", "1..5G", "0.0001K", "0x10", "0x1p4K", "infM", "nanG", "1_0K", "1e999",
		"9223372036854775808", "8388608T", "9999999999TiB", "512M 1G", "512M # half")
}

func TestDuration(t *testing.T) {
	requireReads(t, Duration, 90*time.Second, "90s", "90S", "90 s", "1m30s", "1M 30S", "1.5 m", "90000MS")
	requireReads(t, Duration, 0, "0")
	requireRefuses(t, Duration, "with a unit", "", "10", "1 0s", "1 .5s", "soon", "1,5s")
}

func TestCount(t *testing.T) {
	requireReads(t, Count, 10, "10", "010")
	requireRefuses(t, Count, "whole number", "", "1.5", "1,000", "1 0", "ten")
}

func TestLists(t *testing.T) {
	transports := Words(OneOf("tcp", "shm", "rdma"))
	requireReads(t, transports, []string{"rdma", "tcp"}, "rdma,tcp", "RDMA, Tcp", "rdma tcp", "rdma,,tcp", ",rdma ,tcp", `"rdma","tcp"`, "rdma\ntcp")
	requireRefuses(t, transports, `"quic" is not tcp, shm or rdma`, "quic", "tcp, quic")
	requireRefuses(t, transports, "empty", "", ",", `""`, " , ")

	requireReads(t, List(Size), []int64{64, 1024}, "64,1K", "64 B, 1 KiB")
	requireRefuses(t, List(Size), "not a positive size", "1 500")
}

func TestUser(t *testing.T) {
	requireReads(t, User, 1001, "1001")
	const passwd = "# users\nroot:x:0:0::/root:/bin/sh\n+::::::\nAnn:x:7:7:::\nann:x:8:8:::\nbroken:x::1:::\nlast:x:9:9:::"
	lookUp := func(name string) (int, error) { return userIn(passwd, name) }
	for name, want := range map[string]int{"root": 0, "ROOT": 0, "Ann": 7, "ann": 8, "last": 9} {
		uid, err := lookUp(name)
		require.NoError(t, err)
		assert.Equal(t, want, uid, name)
	}
	requireRefuses(t, lookUp, "id -u", "", "ANN", "roo", "x", "+", "broken", "-1", "4294967296")
}

func TestBlankVariableIsUnset(t *testing.T) {
	for _, blank := range []string{"", " ", `""`, "''\r"} {
		t.Setenv(Transports.Name, blank)
		names, err := Transports.Read()
		require.NoError(t, err)
		assert.Empty(t, names)
	}
	t.Setenv(Transports.Name, ",")
	_, err := Transports.Read()
	assert.EqualError(t, err, "RNET_TRANSPORTS: the list is empty")
}
