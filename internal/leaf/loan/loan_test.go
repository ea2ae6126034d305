package loan

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type lender struct{ Ledger }

func (l *lender) EndLoan(serial uint64, n int) (int, error) { return n, l.End(serial, n) }

func errorOf(_ int, err error) error { return err }

func TestLoanEndsOnlyOnce(t *testing.T) {
	var l lender
	assert.ErrorIs(t, errorOf(Loan{}.End(0)), ErrReturned)
	assert.ErrorIs(t, l.End(0, 0), ErrReturned)

	first := l.lend(make([]byte, 4))
	require.NoError(t, errorOf(first.End(0)))
	assert.Zero(t, l.Standing())
	assert.ErrorIs(t, errorOf(first.End(0)), ErrReturned)

	second := l.lend(first.Bytes)
	assert.ErrorIs(t, errorOf(first.End(0)), ErrReturned, "an old loan cannot end a new one")
	assert.NoError(t, errorOf(second.End(0)))
}

func TestBorrowerStaysWithinTheBytesLent(t *testing.T) {
	var l lender
	loan := l.lend(make([]byte, 4, 8))
	assert.Equal(t, 4, cap(loan.Bytes))
	for _, n := range []int{-1, 5} {
		assert.ErrorContains(t, errorOf(loan.End(n)), "outside the 4 bytes")
		assert.NotZero(t, l.Standing())
	}
	n, err := loan.End(4)
	assert.NoError(t, err)
	assert.Equal(t, 4, n)
}

func (l *lender) lend(bytes []byte) Loan { return New(bytes, l.Lend(bytes), l) }
