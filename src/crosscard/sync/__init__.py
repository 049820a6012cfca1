"""Weight sync: a sender, its receivers, and the frames between them."""
