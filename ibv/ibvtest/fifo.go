package ibvtest

import "slices"

// A fifo is a queue that grows on demand, so that an idle QP costs little
// however deep it was asked to be.
type fifo[T any] struct {
	items     []T // a power of two long
	head, len int
}

func (q *fifo[T]) at(i int) *T { return &q.items[(q.head+i)&(len(q.items)-1)] }

func (q *fifo[T]) push(item T) {
	if q.len == len(q.items) {
		q.items = slices.Concat(q.items[q.head:], q.items[:q.head], make([]T, max(q.len, 2)))
		q.head = 0
	}
	*q.at(q.len) = item
	q.len++
}

func (q *fifo[T]) pop() T {
	var zero T
	slot := q.at(0)
	item := *slot
	*slot = zero
	q.head = (q.head + 1) & (len(q.items) - 1)
	q.len--
	return item
}
